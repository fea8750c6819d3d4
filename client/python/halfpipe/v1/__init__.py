"""The modules that `protoc` generates, for programs that use the stubs and not `halfpipe.Client`.

This package takes the place of a generated `halfpipe/v1` folder, which it would otherwise hide.
"""
