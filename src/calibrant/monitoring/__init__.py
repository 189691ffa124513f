"""Estimates, alarms and new topics from the unlabelled logs of an export. docs/monitor.md describes the method."""
