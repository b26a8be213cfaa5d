"""The release of jobdsl."""

VERSION = "0.2.0"
