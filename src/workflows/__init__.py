"""Users' jobs that span the stages."""
