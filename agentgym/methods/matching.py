"""Matches two lists one to one, for the largest total similarity."""

import numpy as np

from agentgym.seams import FloatArray


def best_matching(similarity: FloatArray) -> list[tuple[int, int]]:
    """The pairs of a row and a column. Whichever are more leave some unmatched.

    This is the method of shortest augmenting paths (Crouse 2016). Ties fall as in SciPy's `linear_sum_assignment`.
    """
    rows, columns = similarity.shape
    if rows > columns:
        return [(row, column) for column, row in best_matching(similarity.T)]
    row_of: dict[int, int] = {}  # by column
    row_price = np.zeros(rows)
    column_price = np.zeros(columns)
    for new_row in range(rows):
        # Dijkstra's search from the new row, through matched pairs, to the nearest free column.
        distance = np.full(columns, np.inf)
        came_from = np.zeros(columns, dtype=int)
        waiting = list(reversed(range(columns)))
        reached: list[int] = []
        row = new_row
        length = 0.0
        while True:
            for column in waiting:
                through_row = length - similarity[row, column] - row_price[row] - column_price[column]
                if through_row < distance[column]:
                    distance[column] = through_row
                    came_from[column] = row
            length = distance[waiting].min()
            nearest = [column for column in waiting if distance[column] == length]
            free = [column for column in nearest if column not in row_of]
            column = free[-1] if free else nearest[0]
            waiting[waiting.index(column)] = waiting[-1]
            waiting.pop()
            if free:
                break
            reached.append(column)
            row = row_of[column]
        # The prices keep every later search's steps from being negative.
        row_price[new_row] += length
        for passed in reached:
            row_price[row_of[passed]] += length - distance[passed]
            column_price[passed] -= length - distance[passed]
        # Each row on the path moves to the column that it led to.
        column_of = {row: column for column, row in row_of.items()}
        end: int | None = column
        while end is not None:
            row_of[end] = int(came_from[end])
            end = column_of.get(row_of[end])
    return [(row, column) for column, row in row_of.items()]
