# The value that no other file here could have.
imgmeta: {access: none}
