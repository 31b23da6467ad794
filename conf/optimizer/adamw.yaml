# torch.optim.AdamW. Takes optimizer.args.
name: adamw
