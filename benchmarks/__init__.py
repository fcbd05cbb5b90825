"""Speed and accuracy measurements. Not part of the installed package."""
