"""Recurrent cells, the LSTM layer and their checkpoints."""
