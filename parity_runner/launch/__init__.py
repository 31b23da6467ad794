"""Starting workers, talking to them, and outliving them."""
