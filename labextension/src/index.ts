import { ILayoutRestorer, JupyterFrontEnd, JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette, Notification } from '@jupyterlab/apputils';
import { INotebookTracker, NotebookPanel } from '@jupyterlab/notebook';
import { LabIcon } from '@jupyterlab/ui-components';

import { Badges } from './badges';
import { Link } from './link';
import { makeTasks, plainCells } from './maketask';
import { Sidebar } from './sidebar';

const icon = new LabIcon({
  name: 'gpucells:lanes',
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24"><g class="jp-icon3" fill="#616161">
    <rect x="2" y="4" width="13" height="4" rx="1"/><rect x="7" y="10" width="15" height="4" rx="1"/>
    <rect x="4" y="16" width="9" height="4" rx="1"/><rect x="15" y="16" width="5" height="4" rx="1"/></g></svg>`
});

function activate(
  app: JupyterFrontEnd,
  notebooks: INotebookTracker,
  palette: ICommandPalette | null,
  restorer: ILayoutRestorer | null
): void {
  const links = new WeakMap<NotebookPanel, Link>();
  const linkOf = (panel: NotebookPanel): Link => {
    let link = links.get(panel);
    if (!link) {
      links.set(panel, (link = new Link(panel)));
      link.refused.connect((_, problem) => Notification.warning(problem, { autoClose: 20_000 }));
      new Badges(link);
    }
    return link;
  };
  const current = () => notebooks.currentWidget && linkOf(notebooks.currentWidget);
  notebooks.forEach(linkOf);
  notebooks.widgetAdded.connect((_, panel) => linkOf(panel));

  const sidebar = new Sidebar(panel => app.shell.activateById(panel.id));
  sidebar.id = 'gpucells-sidebar';
  sidebar.title.icon = icon;
  sidebar.title.caption = 'GPU Tasks';
  sidebar.follow(current());
  notebooks.currentChanged.connect(() => sidebar.follow(current()));
  app.shell.add(sidebar, 'right', { rank: 500 });
  restorer?.add(sidebar, sidebar.id);

  app.commands.addCommand('gpucells:make-task', {
    label: 'Make Cell a GPU Task',
    isEnabled: () => plainCells(notebooks.currentWidget?.content).length > 0,
    execute: () => notebooks.currentWidget && makeTasks(linkOf(notebooks.currentWidget))
  });
  app.commands.addCommand('gpucells:cancel-all', {
    label: 'Cancel All GPU Tasks',
    isEnabled: () => Boolean(current()?.unfinished.length),
    execute: () => current()?.send({ type: 'cancelAll' })
  });
  app.commands.addCommand('gpucells:show-sidebar', {
    label: 'Show GPU Tasks',
    execute: () => app.shell.activateById(sidebar.id)
  });
  for (const name of ['make-task', 'cancel-all', 'show-sidebar']) {
    palette?.addItem({ command: `gpucells:${name}`, category: 'GPU Tasks' });
  }
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: 'gpucells:plugin',
  description: 'Task badges and a GPU sidebar.',
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ICommandPalette, ILayoutRestorer],
  activate
};

export default plugin;
