"""This package puts each job scheduler behind the one small interface in `base.py`."""
