"""One run of a suite: submitting its steps, recording its results and judging them."""
