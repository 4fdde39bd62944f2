"""Using a trained model: `PRM`, the scorers behind it, the reward and the export."""
