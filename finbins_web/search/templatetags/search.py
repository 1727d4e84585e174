"""Template filters for a search's levels, durations and accuracies."""

from django import template

from finbins_web.search import formatting

register = template.Library()
register.filter(formatting.format_level)
register.filter(formatting.format_duration)
register.filter(formatting.format_accuracy)
