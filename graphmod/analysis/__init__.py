"""The names under which pickles of version 1 refer to what is now in `graphmod.tracing`. Nothing else imports this."""
