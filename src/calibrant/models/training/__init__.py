"""Fine-tunes a whole network, or fits a linear head on a frozen encoder."""
