# torchvision's other models need no file: each is offered under its own name.
source: torchvision
name: resnet18
