"""Episodes as a person plays and reads them in a terminal."""
