"""Gets the data and the models of --input to a site. node/inputs/ takes them from there."""
