"""The local web server of `tinychess serve`, and its page."""
