# A text file with one prompt on each line. Needs data.path=.
source: text
