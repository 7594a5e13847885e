"""What the CTree and the VP-tree share: the layout of a node."""
