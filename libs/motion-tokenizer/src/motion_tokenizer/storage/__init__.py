"""The stored formats. Imported only to load or save, because pydantic is slow to import."""
