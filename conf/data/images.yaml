# A folder of images. Needs data.path=.
source: images
