"""The network, its anchors, its losses and its decoding."""
