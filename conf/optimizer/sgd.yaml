# torch.optim.SGD. Takes optimizer.args.
name: sgd
