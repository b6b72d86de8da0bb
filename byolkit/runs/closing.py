from byolkit.runs.summary import Conclusion

__all__ = ["Conclusion"]
