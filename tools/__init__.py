"""Command-line tools, installed as `plainrl.tools` to leave the name `tools` free in site-packages.

A file that runs as `python tools/NAME.py` has no parent package, so it imports the others from
`plainrl.tools`. The other modules use relative imports.
"""
