# The weights stay as they are.
name: none
