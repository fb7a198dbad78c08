"""From a source to a published revision, without running any of the publisher's code."""
