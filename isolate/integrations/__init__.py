"""One thin module for each agent framework. They use isolate's public interface only."""
