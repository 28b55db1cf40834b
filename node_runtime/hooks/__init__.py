"""What a node does around its engine's steps, such as encoding pictures or migrating streams."""
