"""The generation loop over any backend: the scheduler, sequences, prefix cache, sampling and drafts."""
