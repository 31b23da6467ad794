# torch.nn's common layers side by side, at several shapes: a backend's first test.
source: builtin
name: layers
