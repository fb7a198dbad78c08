"""`Runtime` and `Session`, which are the same over every way in, and the service behind them."""
