"""What the broker knows. `model` ties the owners together; an owner imports no model class and sends nothing."""
