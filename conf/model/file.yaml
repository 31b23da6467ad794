# Your own Python file, with build() and inputs(). Needs model.path=.
source: file
