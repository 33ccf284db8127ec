"""One rank's part of a step: inputs, the forward pass and sampling."""
