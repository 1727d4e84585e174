"""One model for each modality of a firm's data: text, figures, categories and permissions."""
