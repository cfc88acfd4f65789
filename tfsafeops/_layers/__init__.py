"""The LSTM and GRU layers."""
