"""Works out the build file that `modelbuild init` writes."""
