# MNIST's files in a local folder. Needs data.path=.
source: mnist
