"""What a worker does for models and trials: kept values, batch sizes and reports."""
