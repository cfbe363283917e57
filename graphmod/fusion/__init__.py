"""Running nodes that are alike and independent as one operation."""
