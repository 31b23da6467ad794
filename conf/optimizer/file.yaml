# What the model file's optimizer(model) returns: an optimizer, or one and a scheduler.
name: file
