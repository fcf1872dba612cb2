/** "Make Cell a GPU Task". */

import { CodeCell } from '@jupyterlab/cells';
import { Notebook } from '@jupyterlab/notebook';

import { isTask, MAGIC } from './format';
import { Link } from './link';

const LOAD = '%load_ext gpucells';
const LOADS = /^[^#\n]*(load_ext|load_extension)\b[^#\n]*\bgpucells\b/m;

/** The selected cells that could be made tasks. The one that loads the extension cannot be. */
export function plainCells(notebook: Notebook | undefined): CodeCell[] {
  return codeCells(notebook)
    .filter(cell => notebook?.isSelectedOrActive(cell) && cell.model.getMetadata('editable') !== false)
    .filter(cell => !isTask(source(cell)) && !LOADS.test(source(cell)));
}

export function makeTasks(link: Link): void {
  const { content: notebook, sessionContext } = link.panel;
  const cells = plainCells(notebook);
  if (cells.length === 0) {
    return;
  }
  cells.forEach(cell => cell.model.sharedModel.updateSource(0, 0, `${MAGIC}\n`));
  const added = loadAboveTasks(notebook);
  const kernel = sessionContext.session?.kernel;
  if (link.connected || !kernel) {
    return;
  }
  if (added) {
    void CodeCell.execute(added, sessionContext).catch(() => undefined); // a restart rejects it
  } else {
    // The notebook's own cell may do much else, so it is not run.
    kernel.requestExecute({ code: LOAD, silent: true, stop_on_error: false });
  }
}

/** Sees that Run All loads the extension before the first task. Returns the cell, if it had to add one. */
function loadAboveTasks(notebook: Notebook): CodeCell | null {
  const cells = codeCells(notebook);
  const first = cells.findIndex(cell => isTask(source(cell)));
  if (cells.slice(0, first).some(cell => LOADS.test(source(cell)))) {
    return null;
  }
  const index = notebook.widgets.indexOf(cells[first]);
  const active = notebook.activeCell;
  const later = cells.find(cell => source(cell).trim() === LOAD);
  if (later) {
    notebook.moveCell(notebook.widgets.indexOf(later), index);
  } else {
    notebook.model?.sharedModel.insertCell(index, { cell_type: 'code', source: LOAD, metadata: { trusted: true } });
  }
  notebook.activeCellIndex = notebook.widgets.findIndex(cell => cell === active);
  return later ? null : (notebook.widgets[index] as CodeCell);
}

function codeCells(notebook: Notebook | undefined): CodeCell[] {
  return notebook?.widgets.filter(cell => cell instanceof CodeCell) ?? [];
}

function source(cell: CodeCell): string {
  return cell.model.sharedModel.getSource();
}
