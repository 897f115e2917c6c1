"""One reader for each format. They import the codecs, so nothing imports them until a source is opened."""
