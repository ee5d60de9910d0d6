"""From files to data sets and pretrained weights."""
