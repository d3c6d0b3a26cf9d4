# defaults
