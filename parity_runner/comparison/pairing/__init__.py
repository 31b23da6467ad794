"""What goes with what on the two sides. Other code asks `Correspondence`."""
