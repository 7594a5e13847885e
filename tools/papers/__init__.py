"""The experiments of the CTree and SC-VPTI papers, with their baselines."""
