"""Decoding images to uint8 RGB, and caching them."""
