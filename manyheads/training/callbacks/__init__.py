"""What watches a run. All that decides its course is in the loop."""
