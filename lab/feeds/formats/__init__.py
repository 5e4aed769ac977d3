"""Each file format, reduced to a layout and blocks of rows whose cells are text."""
