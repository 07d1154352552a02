"""What runs the jobs, behind one small interface."""
