# Conv 1->40 with kernel 28, sigmoid, conv 40->10 with kernel 1.
source: builtin
name: small_net
